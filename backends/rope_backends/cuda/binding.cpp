// From torch tensors to the kernels' arguments. It is bound directly, as the dispatcher alone costs 10 µs,
// and for the same reason it repeats the checks of _arguments.py here.
#include <ATen/ExpandUtils.h>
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
        w.dtype() == q.dtype() && w.dim() == 1 && w.is_contiguous() &&
            w.size(0) == p.head_dim * (c.by_token ? p.heads[i] : 1),
        "weights must be contiguous and of q's dtype: [head_dim], or by token [heads * head_dim]");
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
      TORCH_CHECK_VALUE(
          i == j || (p.out[i].data != p.out[j].data && p.out[i].data != p.in[j].data),
          "a result is the same memory as another tensor, which would be rotated twice or lost");
    check_written(*out[i]);
  }
  p.multiplies = c.multiplies;
}

bool overlaps_launch(int device) {
  static int majors[C10_COMPILE_TIME_MAX_GPUS] = {};
  if (!majors[device]) cudaDeviceGetAttribute(&majors[device], cudaDevAttrComputeCapabilityMajor, device);
  return majors[device] >= 9;
}

// The arguments are the fields of Operands, and the chain.
void launch(const Tensor& q, const Tensor& k, const Tensor& q_out, const Tensor& k_out, Optional cos,
            Optional sin, Optional second_cos, Optional second_sin, Optional positions, Optional frequencies,
            Optional pair_axis, double magnitude, bool read_adjacent, bool write_adjacent, int64_t start,
            bool conjugate, const Chain& c) {
  TORCH_CHECK_VALUE(q.dim() == 4 && k.dim() == 4 && q.size(0) == k.size(0) && q.size(1) == k.size(1) &&
                        q.size(3) == k.size(3) && q.dtype() == k.dtype(),
                    "q and k must be [batch, seq, heads, head_dim], and differ in heads alone");
  const rope::Dtype dtype = dtype_of(q);
  TORCH_CHECK_VALUE(q.is_cuda() && k.device() == q.device(), "all tensors must be on one CUDA device");
  for (Optional x : {&q_out, &k_out, cos, sin, positions, frequencies, pair_axis, c.v, c.v_out, c.slots,
                     c.weights[0], c.weights[1], c.scales[0], c.scales[1], c.scales[2]})
    TORCH_CHECK_VALUE(!x || x->device() == q.device(), "all tensors must be on one CUDA device");
  TORCH_CHECK_VALUE(bool(cos) == bool(sin) && bool(cos) != bool(frequencies),
                    "give either cos and sin, or frequencies");
  TORCH_CHECK_VALUE(positions || !pair_axis, "pair_axis needs positions");

  rope::Problem p{};
  p.in[0] = view_of(q), p.in[1] = view_of(k);
  p.axes = 1, p.batch = q.size(0), p.seq = q.size(1), p.heads[0] = q.size(2), p.heads[1] = k.size(2),
  p.magnitude = magnitude;
  p.read_adjacent = read_adjacent, p.write_adjacent = write_adjacent, p.conjugate = conjugate;
  if (cos) {
    take_tables(p, q, *cos, *sin, bool(positions));
    if (second_cos) p.second_cos = second_cos->data_ptr(), p.second_sin = second_sin->data_ptr();
  } else {
    TORCH_CHECK_VALUE(frequencies->scalar_type() == at::kLong && frequencies->dim() == 2 &&
                          frequencies->size(0) == 2 && frequencies->is_contiguous(),
                      "frequencies must come from pack_frequencies");
    p.frequencies = frequencies->const_data_ptr<int64_t>();
  }
  const int64_t pairs = (cos ? *cos : *frequencies).size(-1), head_dim = q.size(3);
  TORCH_CHECK_VALUE(pairs > 0 && start >= 0 && start <= head_dim - 2 * pairs && head_dim < INT_MAX,
                    "the rotated span does not fit in the head: ", pairs, " pairs from channel ", start,
                    " of ", head_dim);
  TORCH_CHECK_VALUE(2 * pairs * (dtype == rope::Dtype::f64 ? 8 : 4) <= rope::kSharedBytes,
                    "the rotated span does not fit in shared memory");
  p.pairs = pairs, p.start = start, p.head_dim = head_dim;
  if (positions) take_positions(p, *positions, pair_axis);
  take_norm(p, q, c);
  if (c.slots) take_store(p, k, k_out, c);
  take_results(p, {&q, &k, c.v}, {&q_out, &k_out, c.v_out}, c);
  const c10::DeviceIndex device = q.get_device();
  p.overlaps_launch = overlaps_launch(device);
  c10::cuda::OptionalCUDAGuard guard;  // set only if need be, as it asks the driver several times
  if (device != c10::cuda::current_device()) guard.set_index(device);
  if (const cudaError_t error = rope::rotate(p, dtype, c10::cuda::getCurrentCUDAStream(device)))
    C10_CUDA_CHECK(error);
}

Optional optional_tensor(PyObject* object) {
  if (object == Py_None) return nullptr;
  TORCH_CHECK_TYPE(THPVariable_Check(object), "expected a tensor, not ", Py_TYPE(object)->tp_name);
  return &THPVariable_Unpack(object);
}

Chain chain_of(PyObject* const* fields) {
  Optional t[8];
  std::transform(fields, fields + 8, t, optional_tensor);
  Chain chain{t[0], t[1], t[2], {t[3], t[4]}, {t[5], t[6], t[7]}};
  if (fields[8] != Py_None) chain.eps = PyFloat_AsDouble(fields[8]);
  chain.norm_offset = PyErr_Occurred() ? 0 : PyFloat_AsDouble(fields[9]);
  chain.by_token = fields[10] == Py_True, chain.multiplies = fields[11] == Py_True;
  return chain;
}

// Through CPython's own calling convention: pybind11's conversions would add a fifth to the host time.
PyObject* launch_from_python(PyObject*, PyObject* const* arguments, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 16 || count == 28, "launch takes the fields of Operands, and may take Chain's");
  Optional t[11];
  std::transform(arguments, arguments + 11, t, optional_tensor);
  TORCH_CHECK_TYPE(t[0] && t[1] && t[2] && t[3], "q and k must be tensors");
  const double magnitude = PyFloat_AsDouble(arguments[11]);
  const int64_t start = PyErr_Occurred() ? 0 : PyLong_AsLongLong(arguments[14]);
  const int conjugate = PyErr_Occurred() ? 0 : PyObject_IsTrue(arguments[15]);
  const Chain chain = count == 28 && !PyErr_Occurred() ? chain_of(arguments + 16) : Chain{};
  if (PyErr_Occurred()) return nullptr;
  launch(*t[0], *t[1], *t[2], *t[3], t[4], t[5], t[6], t[7], t[8], t[9], t[10], magnitude,
         arguments[12] == Py_True, arguments[13] == Py_True, start, conjugate, chain);
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyMethodDef methods[] = {
    {"launch", reinterpret_cast<PyCFunction>(reinterpret_cast<void*>(launch_from_python)), METH_FASTCALL},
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
