"""A Hugging Face text classifier, quantized within a point on a table of texts and labels.

python samples/text.py hf:distilbert/distilbert-base-uncased-finetuned-sst-2-english reviews.csv "What a film!"

It needs the transformers and text extras; the app that runs the result needs only the text extra.
"""

import sys

import ovdeploy

model, table, *texts = sys.argv[1:]

result = ovdeploy.quantize(model, table, drop=0.01, output="text.int8.ov")
print(f"{result.metric} {result.baseline:.2%} to {result.achieved:.2%}, {result.speedup:.1f}x as fast")

with ovdeploy.Predictor(result.bundle) as predictor:
    for text, prediction in zip(texts, predictor.predict_many(texts), strict=True):
        print(f"{text}: {prediction.label} ({prediction.score:.0%})")
