"""onnxruntime refuses a sequence that is longer than the table, though every position is in range.

Needs onnx and onnxruntime. Prints the result of ONNX's reference evaluator, and then ends with onnxruntime's
error, "Updating cos_cache and sin_cache in RotaryEmbedding is not currently supported".
"""

import numpy as np
import onnx.parser
import onnx.reference
import onnxruntime

model = onnx.parser.parse_model("""<ir_version: 11, opset_import: ["": 23]>
    g (float[1,1,3,2] x, float[2,1] t, int64[1,3] p) => (float[1,1,3,2] y)
    { y = RotaryEmbedding(x, t, t, p) }""")
feed = {"x": np.ones((1, 1, 3, 2), "f"), "t": np.ones((2, 1), "f"), "p": np.array([[0, 1, 0]])}
print(onnx.reference.ReferenceEvaluator(model).run(None, feed))
onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
