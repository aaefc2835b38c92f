"""The families of models. Each module turns a config.json into a `ModelConfig`, by how it differs from Llama."""
