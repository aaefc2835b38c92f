"""The routes of models that do one thing: moderation, reranking, transcription, speech and images."""
