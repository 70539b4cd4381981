// From torch tensors to the kernels' arguments. It is bound directly, as the dispatcher alone costs 10 µs,
// and for the same reason it repeats the checks of _arguments.py here.
#include <ATen/ExpandUtils.h>
#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "rope.h"

namespace {

using at::Tensor;
using Optional = const Tensor*;

rope::Dtype dtype_of(const Tensor& x) {
  switch (x.scalar_type()) {
    case at::kHalf:
      return rope::Dtype::f16;
    case at::kBFloat16:
      return rope::Dtype::bf16;
    case at::kFloat:
      return rope::Dtype::f32;
    case at::kDouble:
      return rope::Dtype::f64;
    default:
      TORCH_CHECK_VALUE(false, "tensors must be float16, bfloat16, float32 or float64");
  }
}

// An axis of one element broadcasts, whatever its stride says.
int64_t stride(const Tensor& x, int axis) { return x.sizes()[axis] == 1 ? 0 : x.strides()[axis]; }

rope::View view_of(const Tensor& x) {
  if (x.numel() == 0) return {};
  return {x.data_ptr(), stride(x, 0), stride(x, 1), stride(x, 2), x.strides()[3]};
}

bool broadcasts(const Tensor& x, int axis, int64_t size) { return x.size(axis) == 1 || x.size(axis) == size; }

void check_written(const Tensor& x) {
  TORCH_CHECK_VALUE(!(x.requires_grad() && c10::GradMode::is_enabled()),
                    "a tensor that requires grad cannot be overwritten; use rotate, not rotate_");
  for (int axis = 0; axis < x.dim() && x.numel(); ++axis)
    TORCH_CHECK_VALUE(x.size(axis) == 1 || x.stride(axis) != 0, "an expanded tensor cannot be overwritten");
  if (!x.is_inference()) x.unsafeGetTensorImpl()->bump_version();
}

void take_tables(rope::Problem& p, const Tensor& q, const Tensor& cos, const Tensor& sin, bool by_position) {
  TORCH_CHECK_VALUE(cos.sizes() == sin.sizes() && cos.dtype() == sin.dtype(),
                    "cos and sin must have one shape and dtype");
  TORCH_CHECK_VALUE(cos.dtype() == q.dtype() || cos.scalar_type() == at::kFloat,
                    "tables must be float32, or of q's dtype");
  TORCH_CHECK_VALUE(cos.dim() == 2 || (cos.dim() == 4 && !by_position),
                    "tables must be [rows, pairs], or without positions [batch, seq, heads, pairs]");
  for (int axis = 0; axis < cos.dim() && cos.numel(); ++axis)
    TORCH_CHECK_VALUE(stride(cos, axis) == stride(sin, axis), "cos and sin must have the same strides");
  TORCH_CHECK_VALUE(p.magnitude == 1, "magnitude goes with frequencies; tables must include it");
  if (cos.dim() == 2) {
    TORCH_CHECK_VALUE(by_position || cos.size(0) >= p.seq, "the tables have fewer rows than q has tokens");
    p.cos = {cos.data_ptr(), 0, cos.stride(0), 0, cos.stride(1)}, p.table_rows = cos.size(0);
  } else {
    TORCH_CHECK_VALUE(broadcasts(cos, 0, p.batch) && broadcasts(cos, 1, p.seq) &&
                          broadcasts(cos, 2, p.heads[0]) &&
                          (p.heads[1] == 0 || broadcasts(cos, 2, p.heads[1])),
                      "the tables do not broadcast against q and k");
    p.cos = view_of(cos), p.table_rows = p.seq;
  }
  p.sin = sin.data_ptr(), p.float32_tables = cos.scalar_type() == at::kFloat;
}

void take_positions(rope::Problem& p, const Tensor& positions, Optional pair_axis) {
  const int dims = positions.dim();
  TORCH_CHECK_VALUE(positions.scalar_type() == at::kLong && (dims == 2 || dims == 3) &&
                        broadcasts(positions, dims - 2, p.batch) && positions.size(dims - 1) == p.seq,
                    "positions must be int64 [batch, seq] or [axes, batch, seq]");
  p.axes = dims == 3 ? positions.size(0) : 1;
  TORCH_CHECK_VALUE(p.axes == 1 || (p.axes > 1 && pair_axis), "positions with several axes need pair_axis");
  p.positions = {positions.data_ptr(), stride(positions, dims - 2), stride(positions, dims - 1),
                 stride(positions, 0), 0};
  if (pair_axis) {
    TORCH_CHECK_VALUE(pair_axis->scalar_type() == at::kLong && pair_axis->dim() == 1 &&
                          pair_axis->size(0) == p.pairs && pair_axis->is_contiguous(),
                      "pair_axis must be contiguous int64 [pairs]");
    p.pair_axis = pair_axis->const_data_ptr<int64_t>();
  }
}

// The fields of Operands.
struct Operands {
  Optional q, k, q_out, k_out, cos, sin, second_cos, second_sin, positions, frequencies, pair_axis;
  double magnitude;
  bool read_adjacent, write_adjacent;
  int64_t start;
  bool conjugate;
};

// The fields of Chain.
struct Chain {
  Optional v, v_out, slots, weights[2], scales[3];
  std::optional<double> eps;
  double norm_offset;
  bool by_token, multiplies;
};

void take_norm(rope::Problem& p, const Tensor& q, const Chain& c) {
  TORCH_CHECK_VALUE(bool(c.weights[0]) == bool(c.weights[1]) && (c.eps || !c.weights[0]),
                    "a norm takes eps, alone or with both q_weight and k_weight");
  if (!c.eps) return;
  p.norm = c.by_token ? rope::Norm::token : rope::Norm::head, p.eps = *c.eps, p.norm_offset = c.norm_offset;
  for (int i = 0; i < 2 && c.weights[i]; ++i) {
    const Tensor& w = *c.weights[i];
    TORCH_CHECK_VALUE(
        w.dtype() == c.weights[0]->dtype() && (w.dtype() == q.dtype() || w.scalar_type() == at::kFloat),
        "weights must be both float32, or both of q's dtype");
    TORCH_CHECK_VALUE(
        w.dim() == 1 && w.is_contiguous() && w.size(0) == p.head_dim * (c.by_token ? p.heads[i] : 1),
        "weights must be contiguous: [head_dim], or by token [heads * head_dim]");
    p.float32_weights = w.scalar_type() == at::kFloat;
    p.weights[i] = w.data_ptr();
  }
}

void take_store(rope::Problem& p, const Tensor& k, const Tensor& k_cache, const Chain& c) {
  TORCH_CHECK_VALUE(c.slots->scalar_type() == at::kLong && c.slots->dim() == 1 && c.slots->is_contiguous() &&
                        c.slots->size(0) == p.batch * p.seq,
                    "slots must be contiguous int64 [tokens]");
  TORCH_CHECK_VALUE(k_cache.dim() == 4 && k_cache.sizes().slice(2) == k.sizes().slice(2),
                    "k_cache must be [pages, page, k_heads, head_dim]");
  p.slots = c.slots->const_data_ptr<int64_t>(), p.page = k_cache.size(1),
  p.capacity = k_cache.size(0) * p.page;
  if (!c.v) return;
  const Tensor &v = *c.v, &v_cache = *c.v_out;
  TORCH_CHECK_VALUE(v.dim() == 4 && v.sizes().slice(0, 3) == k.sizes().slice(0, 3) &&
                        v.dtype() == k.dtype() && v.size(3) < INT_MAX,
                    "v must differ from k in its width alone");
  TORCH_CHECK_VALUE(v_cache.dim() == 4 && v_cache.sizes().slice(0, 3) == k_cache.sizes().slice(0, 3) &&
                        v_cache.size(3) == v.size(3),
                    "v_cache must be shaped like k_cache, but as wide as v");
  p.in[2] = view_of(v), p.v_dim = v.size(3), p.heads[2] = p.v_dim ? v.size(2) : 0;
}

constexpr char kSameMemory[] =
    "a result is the same memory as another tensor, which would be rotated twice or lost";

void take_results(rope::Problem& p, const Optional (&in)[3], const Optional (&out)[3], const Chain& c) {
  for (int i = 0; i < 3 && in[i]; ++i) {
    if (Optional scale = c.scales[i]) {
      TORCH_CHECK_VALUE(scale->scalar_type() == at::kFloat && scale->numel() == 1,
                        "a scale must be a float32 tensor of one element");
      p.scales[i] = scale->const_data_ptr<float>();
    }
    TORCH_CHECK_VALUE(out[i]->scalar_type() == (c.scales[i] ? at::kFloat8_e4m3fn : in[0]->scalar_type()),
                      "a result needs a tensor of float8_e4m3fn if it has a scale, and else of q's dtype");
    TORCH_CHECK_VALUE((i && c.slots) || out[i]->sizes() == in[i]->sizes(),
                      "q_out and k_out must be shaped like q and k");
    p.in_place[i] = in[i]->is_same(*out[i]), p.out[i] = p.in_place[i] ? p.in[i] : view_of(*out[i]);
  }
  for (int i = 0; i < 3 && in[i]; ++i) {
    for (int j = 0; j < 3 && p.out[i].data; ++j)
      TORCH_CHECK_VALUE(i == j || (p.out[i].data != p.out[j].data && p.out[i].data != p.in[j].data),
                        kSameMemory);
    check_written(*out[i]);
  }
  p.multiplies = c.multiplies;
}

bool overlaps_launch(int device) {
  static int majors[C10_COMPILE_TIME_MAX_GPUS] = {};
  if (!majors[device]) cudaDeviceGetAttribute(&majors[device], cudaDevAttrComputeCapabilityMajor, device);
  return majors[device] >= 9;
}

void check_devices(const Tensor& q, std::initializer_list<Optional> others) {
  for (Optional x : others)
    TORCH_CHECK_VALUE(q.is_cuda() && (!x || x->device() == q.device()),
                      "all tensors must be on one CUDA device");
}

void take_call(rope::Problem& p, const Operands& o, const Chain& c) {
  const Tensor &q = *o.q, &k = *o.k;
  TORCH_CHECK_VALUE(q.dim() == 4 && k.dim() == 4 && q.size(0) == k.size(0) && q.size(1) == k.size(1) &&
                        q.size(3) == k.size(3) && q.dtype() == k.dtype(),
                    "q and k must be [batch, seq, heads, head_dim], and differ in heads alone");
  const rope::Dtype dtype = dtype_of(q);
  check_devices(q, {o.k, o.q_out, o.k_out, o.cos, o.sin, o.positions, o.frequencies, o.pair_axis, c.v,
                    c.v_out, c.slots, c.weights[0], c.weights[1], c.scales[0], c.scales[1], c.scales[2]});
  TORCH_CHECK_VALUE(bool(o.cos) == bool(o.sin) && bool(o.cos) != bool(o.frequencies),
                    "give either cos and sin, or frequencies");
  TORCH_CHECK_VALUE(o.positions || !o.pair_axis, "pair_axis needs positions");

  p.in[0] = view_of(q), p.in[1] = view_of(k);
  p.axes = 1, p.batch = q.size(0), p.seq = q.size(1), p.heads[0] = q.size(2), p.heads[1] = k.size(2),
  p.magnitude = o.magnitude;
  p.read_adjacent = o.read_adjacent, p.write_adjacent = o.write_adjacent, p.conjugate = o.conjugate;
  if (o.cos) {
    take_tables(p, q, *o.cos, *o.sin, bool(o.positions));
    if (o.second_cos) p.second_cos = o.second_cos->data_ptr(), p.second_sin = o.second_sin->data_ptr();
  } else {
    TORCH_CHECK_VALUE(o.frequencies->scalar_type() == at::kLong && o.frequencies->dim() == 2 &&
                          o.frequencies->size(0) == 2 && o.frequencies->is_contiguous(),
                      "frequencies must come from pack_frequencies");
    p.frequencies = o.frequencies->const_data_ptr<int64_t>();
  }
  const int64_t pairs = (o.cos ? o.cos : o.frequencies)->size(-1), head_dim = q.size(3);
  TORCH_CHECK_VALUE(pairs > 0 && o.start >= 0 && o.start <= head_dim - 2 * pairs && head_dim < INT_MAX,
                    "the rotated span does not fit in the head: ", pairs, " pairs from channel ", o.start,
                    " of ", head_dim);
  TORCH_CHECK_VALUE(2 * pairs * (dtype == rope::Dtype::f64 ? 8 : 4) <= rope::kSharedBytes,
                    "the rotated span does not fit in shared memory");
  p.pairs = pairs, p.start = o.start, p.head_dim = head_dim;
  if (o.positions) take_positions(p, *o.positions, o.pair_axis);
  take_norm(p, q, c);
  if (c.slots) take_store(p, k, *o.k_out, c);
  take_results(p, {o.q, o.k, c.v}, {o.q_out, o.k_out, c.v_out}, c);
  p.overlaps_launch = overlaps_launch(q.get_device());
}

// `given` are the gradients of the forward pass's results, and `totals` take those of the weights.
void take_gradients(rope::Backward& p, const Operands& o, const Chain& c, const Optional (&given)[2],
                    const Optional (&totals)[2]) {
  check_devices(*o.q, {given[0], given[1], totals[0], totals[1]});
  for (int i = 0; i < 2; ++i) {
    const Tensor& x = i ? *o.k : *o.q;
    TORCH_CHECK_VALUE(given[i]->sizes() == x.sizes() && given[i]->dtype() == x.dtype(),
                      "the results' gradients must have the shapes and dtype of q and k");
    p.gradients[i] = view_of(*given[i]);
    if (!totals[0] && !totals[1]) continue;
    TORCH_CHECK_VALUE(totals[i] && c.weights[i] && totals[i]->sizes() == c.weights[i]->sizes() &&
                          totals[i]->dtype() == c.weights[i]->dtype() && totals[i]->is_contiguous(),
                      "dq_weight and dk_weight go together, each contiguous and like its weight");
    check_written(*totals[i]);
    p.weight_gradients[i] = totals[i]->numel() ? totals[i]->data_ptr() : nullptr;
  }
  const void* starts[] = {p.out[0].data, p.out[1].data, p.weight_gradients[0], p.weight_gradients[1],
                          p.in[0].data,  p.in[1].data,  p.gradients[0].data,   p.gradients[1].data};
  for (int i = 0; i < 4; ++i)
    TORCH_CHECK_VALUE(!starts[i] || std::count(starts, std::end(starts), starts[i]) == 1, kSameMemory);
}

template <typename Launch>
void on_device_of(const Tensor& q, Launch launch) {
  const c10::DeviceIndex device = q.get_device();
  c10::cuda::OptionalCUDAGuard guard;  // set only if need be, as it asks the driver several times
  if (device != c10::cuda::current_device()) guard.set_index(device);
  if (const cudaError_t error = launch(c10::cuda::getCurrentCUDAStream(device))) C10_CUDA_CHECK(error);
}

// Reads a call's arguments in order. pybind11's conversions would add a fifth to the host time.
struct Fields {
  PyObject* const* next;

  Optional optional() {
    PyObject* object = *next++;
    if (object == Py_None) return nullptr;
    TORCH_CHECK_TYPE(THPVariable_Check(object), "expected a tensor, not ", Py_TYPE(object)->tp_name);
    return &THPVariable_Unpack(object);
  }
  Optional tensor() {
    Optional x = optional();
    TORCH_CHECK_TYPE(x, "expected a tensor, not None");
    return x;
  }
  double real() { return checked(PyFloat_AsDouble(*next++)); }
  std::optional<double> optional_real() {
    if (*next != Py_None) return real();
    ++next;
    return std::nullopt;
  }
  int64_t integer() { return checked(PyLong_AsLongLong(*next++)); }
  bool flag() { return checked(PyObject_IsTrue(*next++)); }

  template <typename Value>
  static Value checked(Value value) {
    if (value == -1 && PyErr_Occurred()) throw pybind11::error_already_set();
    return value;
  }
};

constexpr Py_ssize_t kOperandsFields = 16, kChainFields = 12, kBackwardFields = 9;

// Braces evaluate from left to right.
Operands operands_of(Fields& f) {
  return {f.tensor(),   f.tensor(),   f.tensor(),   f.tensor(),   f.optional(), f.optional(),
          f.optional(), f.optional(), f.optional(), f.optional(), f.optional(), f.real(),
          f.flag(),     f.flag(),     f.integer(),  f.flag()};
}

Chain chain_of(Fields& f) {
  return {f.optional(),
          f.optional(),
          f.optional(),
          {f.optional(), f.optional()},
          {f.optional(), f.optional(), f.optional()},
          f.optional_real(),
          f.real(),
          f.flag(),
          f.flag()};
}

PyObject* launch(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == kOperandsFields || count == kOperandsFields + kChainFields,
                   "launch takes the fields of Operands, and may take Chain's");
  Fields fields{arguments};
  const Operands o = operands_of(fields);
  rope::Problem p{};
  take_call(p, o, count > kOperandsFields ? chain_of(fields) : Chain{});
  on_device_of(*o.q, [&](cudaStream_t stream) { return rope::rotate(p, dtype_of(*o.q), stream); });
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyObject* launch_backward(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == kOperandsFields + kBackwardFields,
                   "launch_backward takes the fields of Operands and of Backward");
  Fields f{arguments};
  const Operands o = operands_of(f);
  const Optional given[2] = {f.tensor(), f.tensor()};
  Chain c{};
  for (Optional& weight : c.weights) weight = f.optional();
  const Optional totals[2] = {f.optional(), f.optional()};
  c.eps = f.real();
  c.norm_offset = f.real();
  c.by_token = f.flag();
  rope::Backward p{};
  take_call(p, o, c);
  take_gradients(p, o, c, given, totals);
  std::vector<Tensor> held;
  const rope::Scratch scratch = [&](size_t bytes) {
    return held.emplace_back(at::empty({int64_t(bytes)}, o.q->options().dtype(at::kByte))).data_ptr();
  };
  on_device_of(
      *o.q, [&](cudaStream_t stream) { return rope::rotate_backward(p, dtype_of(*o.q), scratch, stream); });
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyMethodDef methods[] = {
    {"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(launch)), METH_FASTCALL},
    {"launch_backward", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(launch_backward)),
     METH_FASTCALL},
    {}};

void apply_rotary(const Tensor& x1, const Tensor& x2, const Tensor& cos, const Tensor& sin,
                  const Tensor& out1, const Tensor& out2, bool conjugate) {
  const Tensor* tensors[] = {&x1, &x2, &cos, &sin, &out1, &out2};
  TORCH_CHECK_VALUE(out1.sizes() == out2.sizes() && out1.dim() <= rope::kMaxDims,
                    "out1 and out2 must have one shape, of at most ", rope::kMaxDims, " dimensions");
  rope::Elementwise p{};
  p.dims = out1.dim(), p.count = out1.numel(), p.conjugate = conjugate;
  for (int t = 0; t < 6; ++t) {
    const Tensor& x = *tensors[t];
    TORCH_CHECK_VALUE(x.is_cuda() && x.device() == x1.device() && x.dtype() == x1.dtype(),
                      "all six tensors must have one dtype, and be on one CUDA device");
    TORCH_CHECK_VALUE(at::is_expandable_to(x.sizes(), out1.sizes()), x.sizes(), " does not broadcast to ",
                      out1.sizes());
    p.data[t] = x.data_ptr();
    for (int axis = 0; axis < x.dim(); ++axis) p.strides[t][p.dims - x.dim() + axis] = stride(x, axis);
  }
  std::copy(out1.sizes().begin(), out1.sizes().end(), p.sizes);
  check_written(out1), check_written(out2);
  const c10::cuda::CUDAGuard guard(x1.device());
  C10_CUDA_CHECK(rope::rotate_elementwise(p, dtype_of(x1), c10::cuda::getCurrentCUDAStream()));
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  PyModule_AddFunctions(module.ptr(), methods);
  module.def("apply_rotary", &apply_rotary);
}
