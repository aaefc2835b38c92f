import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

from cachewall_backend.embeddings.config import SETTINGS_FILES
from cachewall_backend.model.files import locate

SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 200}


@pytest.fixture(scope="session")
def minilm():
    return "sentence-transformers/all-MiniLM-L6-v2"


@pytest.fixture
def write_encoder(tmp_path, minilm):
    """Writes a small random model with MiniLM's vocabulary, in the format of the library's first releases."""

    def write(model_type="bert", pooling=None, dense=None, files=None, **settings):
        torch.manual_seed(0)
        inner = {"hidden_dim" if model_type == "distilbert" else "intermediate_size": 48}
        config = transformers.AutoConfig.for_model(model_type, vocab_size=30522, **SHAPE | inner | settings)
        model = transformers.AutoModel.from_config(config)
        for parameter in model.parameters():
            parameter.data += 0.2 * torch.randn_like(parameter)  # Biases and norms start out as 0 and 1.
        model.save_pretrained(tmp_path)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copyfile(locate(minilm, SETTINGS_FILES) / name, tmp_path / name)

        modules = {"": "Transformer", "1_Pooling": "Pooling"}
        contents = {"1_Pooling/config.json": {"word_embedding_dimension": 32} | (pooling or {})}
        if dense:
            modules |= {"2_Dense": "Dense", "3_Normalize": "Normalize"}
            contents["2_Dense/config.json"] = {"in_features": 32, "out_features": 8} | dense
            tensors = {"linear.weight": torch.randn(8, 32) / 8}
            if dense.get("bias", True):
                tensors["linear.bias"] = torch.randn(8)
            if dense.get("use_residual"):
                tensors["residual.weight"] = torch.randn(8, 32)
            (tmp_path / "2_Dense").mkdir()
            save_file(tensors, tmp_path / "2_Dense/model.safetensors")
        contents["modules.json"] = [
            {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{name}"}
            for index, (path, name) in enumerate(modules.items())
        ]
        for name, value in (contents | (files or {})).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(json.dumps(value))
        return tmp_path

    return write
