"""The one list of the built-in tasks. It imports none of them, so that --help can name them and stay quick."""

# Each task's name, with its module in ovdeploy.tasks and its class.
# Where several recognise a model's outputs or its labels, the last one wins.
BUILT_IN_TASKS = {
    "other": ("base", "Task"),
    "regression": ("regression", "Regression"),
    "multi-label": ("multi_label", "MultiLabel"),
    "image-to-image": ("image_to_image", "ImageToImage"),
    "segmentation": ("segmentation", "Segmentation"),
    "classification": ("classification", "Classification"),
    "detection": ("detection", "Detection"),
    "embedding": ("embedding", "Embedding"),
    "image-and-text": ("image_and_text", "ImageAndText"),
    "reranking": ("reranking", "Reranking"),
    "token-classification": ("token_classification", "TokenClassification"),
    "question-answering": ("question_answering", "QuestionAnswering"),
    "text-recognition": ("text_recognition", "TextRecognition"),
    "transcription": ("transcription", "Transcription"),
    "speech": ("speech", "Speech"),
}
