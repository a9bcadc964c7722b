"""The whole job from Python: export a model, quantize it within a point, and run it."""

import digits
import ovdeploy

bundle = ovdeploy.export(digits.trained(), digits.images[:1], output="digits.ov")
result = ovdeploy.quantize(bundle, digits.validation, drop=0.01)
print(f"{result.bundle}: {result.metric} {result.baseline:.2%} to {result.achieved:.2%}")

with ovdeploy.Predictor(result.bundle) as predictor:
    print("digit", predictor(digits.images[7:8]).argmax())
