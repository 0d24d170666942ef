"""Llama's architecture as an ordinary Flax model, and its pretrained weights."""

import json
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen as nn
from jax import Array


class Block(nn.Module):
    config: dict[str, Any]

    @nn.compact
    def __call__(self, x: Array, _: None) -> tuple[Array, None]:
        c, width = self.config, x.shape[-1]
        size = width // c["num_attention_heads"]

        def dense(name: str, features: int, x: Array) -> Array:
            return nn.Dense(features, use_bias=False, name=f"{name}_proj")(x)

        def heads(name: str, count: int, x: Array) -> Array:
            return dense(name, count * size, x).reshape(*x.shape[:2], count, size)

        y = nn.RMSNorm(c["rms_norm_eps"], name="input_layernorm")(x)
        q = _rotated(heads("q", c["num_attention_heads"], y), c["rope_theta"])
        k = _rotated(heads("k", c["num_key_value_heads"], y), c["rope_theta"])
        v = heads("v", c["num_key_value_heads"], y)
        y = jax.nn.dot_product_attention(q, k, v, is_causal=True)
        x += dense("o", width, y.reshape(x.shape))
        y = nn.RMSNorm(c["rms_norm_eps"], name="post_attention_layernorm")(x)
        gate, up = (dense(name, c["intermediate_size"], y) for name in ("gate", "up"))
        return x + dense("down", width, nn.silu(gate) * up), None


class Llama(nn.Module):
    """It computes in float32, whatever the dtype of the weights it is given."""

    config: dict[str, Any]  # As in a checkpoint's config.json.

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        c = self.config
        embed = nn.Embed(c["vocab_size"], c["hidden_size"], jnp.float32, name="embed")
        layers = nn.scan(
            nn.remat(Block),
            variable_axes={"params": 0},
            split_rngs={"params": True},
            length=c["num_hidden_layers"],
        )
        x, _ = layers(c, name="layers")(embed(tokens), None)
        return embed.attend(nn.RMSNorm(c["rms_norm_eps"], name="norm")(x))

    @nn.nowrap
    def loss(self, params: Any, windows: Array) -> Array:
        """The cross-entropy of each token of `windows`, given those before it."""
        logits, labels = self.apply({"params": params}, windows[:, :-1]), windows[:, 1:]
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

    @nn.nowrap
    def shapes(self, dtype: str) -> Any:
        tokens = jnp.zeros((1, 1), int)
        params = jax.eval_shape(self.init, jax.random.key(0), tokens)["params"]
        return jax.tree.map(lambda p: p.update(dtype=jnp.dtype(dtype)), params)


def _rotated(x: Array, theta: float) -> Array:
    length, half = x.shape[1], x.shape[-1] // 2
    angles = jnp.arange(length)[:, None, None] * theta ** (-jnp.arange(half) / half)
    cos, sin, (a, b) = jnp.cos(angles), jnp.sin(angles), jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def sized(vocabulary: int, width: int, layers: int) -> Llama:
    """A model with `12 * width**2` parameters in each layer."""
    heads = width // 128
    return Llama(
        dict(
            vocab_size=vocabulary,
            hidden_size=width,
            num_hidden_layers=layers,
            intermediate_size=8 * width // 3 // 32 * 32,
            num_attention_heads=heads,
            num_key_value_heads=heads,
            rms_norm_eps=1e-5,
            rope_theta=1e4,
        )
    )


def pretrained(repository: str, dtype: str) -> tuple[Llama, Any]:
    """Downloads a model with tied embeddings from huggingface.co."""
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    config = json.loads(Path(hf_hub_download(repository, "config.json")).read_text())
    model, weights = Llama(config), hf_hub_download(repository, "model.safetensors")

    def read(name: str) -> np.ndarray:
        with safe_open(weights, "numpy") as file:  # Closing it unmaps its pages.
            return file.get_tensor(f"model.{name}.weight").astype(jnp.dtype(dtype))

    def load(path: Any, p: Any) -> Array:
        name = path[-2].key
        if path[0].key != "layers":
            return jnp.array(read("embed_tokens" if name == "embed" else name))
        if name.endswith("_proj"):
            name = f"{'self_attn' if len(name) == 6 else 'mlp'}.{name}"
        layers = range(p.shape[0])
        return jnp.array(np.stack([read(f"layers.{i}.{name}").T for i in layers]))

    return model, jax.tree.map_with_path(load, model.shapes(dtype))
