"""GPT-2's architecture with scanned layers, at any size, and its pretrained weights."""

import functools
import json
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array

Params = dict[str, Any]


class Transformer(NamedTuple):
    """It computes in float32, whatever the dtype of the weights it is given."""

    vocabulary: int = 128
    context: int = 64
    width: int = 64
    heads: int = 4
    layers: int = 2

    def shapes(self) -> Params:
        """The weights' shapes, under the names that GPT-2's checkpoints use."""
        d = self.width
        weights = {
            "ln_1": (d,),
            "attn.c_attn": (d, 3 * d),
            "attn.c_proj": (d, d),
            "ln_2": (d,),
            "mlp.c_fc": (d, 4 * d),
            "mlp.c_proj": (4 * d, d),
        }
        block = {f"{k}.weight": (self.layers, *s) for k, s in weights.items()}
        block |= {f"{k}.bias": (self.layers, s[-1]) for k, s in weights.items()}
        return {
            "wte.weight": (self.vocabulary, d),
            "wpe.weight": (self.context, d),
            "ln_f.weight": (d,),
            "ln_f.bias": (d,),
            "h": block,
        }

    def init(self, key: Array, dtype: str = "float32") -> Params:
        def draw(name: str, key: Array, shape: Any) -> Any:
            if isinstance(shape, dict):
                pairs = zip(shape, jax.random.split(key, len(shape)), strict=True)
                return {name: draw(name, key, shape[name]) for name, key in pairs}
            if name.endswith("bias") or name.startswith("ln"):
                return jnp.full(shape, name.endswith("weight"), dtype)
            if len(shape) == 3:  # A layer at a time, as a whole stack may not fit.
                keys = jax.random.split(key, shape[0])
                return jax.lax.map(lambda key: draw(name, key, shape[1:]), keys)
            inputs = self.width if name.startswith("w") else shape[0]
            return (jax.random.normal(key, shape) / math.sqrt(inputs)).astype(dtype)

        return draw("", key, self.shapes())

    def block(self, x: Array, p: Params) -> tuple[Array, None]:
        def dense(name: str, x: Array) -> Array:
            return x @ p[f"{name}.weight"] + p[f"{name}.bias"]

        p = optax.tree.cast(p, jnp.float32)
        qkv = dense("attn.c_attn", _norm(p, "ln_1", x))
        qkv = qkv.reshape(*x.shape[:2], 3 * self.heads, -1).swapaxes(1, 2)
        q, k, v = jnp.split(qkv, 3, 1)
        scores = q @ k.mT / math.sqrt(q.shape[-1])
        scores = jnp.where(jnp.tri(x.shape[1], dtype=bool), scores, -1e9)
        y = (jax.nn.softmax(scores) @ v).swapaxes(1, 2)
        x += dense("attn.c_proj", y.reshape(x.shape))
        y = jax.nn.gelu(dense("mlp.c_fc", _norm(p, "ln_2", x)))
        return x + dense("mlp.c_proj", y), None

    def loss(
        self, params: Params, windows: Array, scan: Callable[..., Any] = jax.lax.scan
    ) -> Array:
        """The cross-entropy of each token of `windows`, given those before it."""
        tokens, labels = windows[:, :-1], windows[:, 1:]
        p = {k: x.astype(jnp.float32) for k, x in params.items() if k != "h"}
        x = p["wte.weight"][tokens] + p["wpe.weight"][: tokens.shape[1]]
        x, _ = scan(self.block, x, params["h"])
        logits = _norm(p, "ln_f", x) @ p["wte.weight"].T
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()


def _norm(p: Params, name: str, x: Array) -> Array:
    return jax.nn.standardize(x) * p[f"{name}.weight"] + p[f"{name}.bias"]


def pretrained(repository: str, dtype: str = "float32") -> tuple[Transformer, Params]:
    """Downloads a model of the GPT-2 family from huggingface.co."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    download = functools.partial(hf_hub_download, repository)
    config = json.loads(Path(download("config.json")).read_text())
    keys = "vocab_size", "n_positions", "n_embd", "n_head", "n_layer"
    model, weights = Transformer(*map(config.get, keys)), download("model.safetensors")

    def read(name: str) -> np.ndarray:
        with safe_open(weights, "numpy") as file:  # Closing it unmaps its pages.
            names = {k.removeprefix("transformer."): k for k in file.keys()}  # noqa: SIM118
            return file.get_tensor(names[name]).astype(jnp.dtype(dtype))

    shapes, layers = model.shapes(), range(model.layers)
    stacks = {
        name: jnp.array(np.stack([read(f"h.{i}.{name}") for i in layers]))
        for name in shapes.pop("h")
    }
    return model, {name: jnp.array(read(name)) for name in shapes} | {"h": stacks}
