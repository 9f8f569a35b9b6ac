"""A Hugging Face image-text model as a source of features. It reads safetensors only, and no remote code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from safetensors import SafetensorError
from torch import Tensor

from policies.base import PolicyUnusable
from policies.controller.features import NAME_MARK, Features, FeatureSpec
from rollyard.devices import torch_device
from rollyard.lfs import pointer_within


class Encoder:
    def __init__(self, spec: FeatureSpec, adapter: Path | None = None, *, full_precision: bool = False) -> None:
        transformers.logging.disable_progress_bar()
        self.spec, self.device = spec, torch_device(repeatable=True, full_precision=full_precision)
        # Most CPUs only emulate bfloat16.
        dtype = torch.float32 if full_precision or self.device.type == "cpu" else torch.bfloat16
        try:
            self._processor = transformers.AutoProcessor.from_pretrained(spec.vlm, trust_remote_code=False)
            self._whole: Any = transformers.AutoModelForImageTextToText.from_pretrained(
                spec.vlm, dtype=dtype, use_safetensors=True, trust_remote_code=False
            )
        except (OSError, ValueError, KeyError, SafetensorError) as error:
            cause = pointer_within(Path(spec.vlm)) or error  # only now, since a repository also holds unused formats
            raise PolicyUnusable(f"Cannot load '{spec.vlm}' as an image-text model: {cause}") from error
        self._whole.to(self.device).eval().requires_grad_(False)
        self._model = self._whole.base_model  # without the vocabulary head, which no feature needs
        layers = self._whole.config.get_text_config().num_hidden_layers
        # The last layers serve the next word. Earlier ones hold more of the scene.
        self._layer = round(0.7 * layers) if spec.layer is None else spec.layer
        if not -layers - 1 <= self._layer <= layers:
            raise PolicyUnusable(f"'{spec.vlm}' has {layers} layers, and so no hidden state {spec.layer}.")
        self._see_one_tile()
        self.adapted: Any = None  # a PeftModel
        if adapter:
            from peft import PeftModel

            self.adapted = PeftModel.from_pretrained(self._whole, adapter, is_trainable=True).eval()

    def add_adapter(self, rank: int) -> None:
        """On the language model's attention, up to the feature's layer. It starts as no change at all."""
        from peft import LoraConfig, get_peft_model

        layers = self._whole.get_decoder().layers
        before = {id(module) for module in layers[: self._layer % (len(layers) + 1)].modules()}
        targets = [
            name
            for name, module in self._whole.named_modules()
            if id(module) in before and isinstance(module, torch.nn.Linear) and "attn" in name
        ]
        self.adapted = get_peft_model(self._whole, LoraConfig(r=rank, lora_alpha=rank, target_modules=targets)).eval()

    def ask(self, frame: np.ndarray, name: str) -> Features:
        return self.ask_all([frame], [name])[0]

    def ask_all(self, frames: Sequence[np.ndarray], names: Sequence[str]) -> list[Features]:
        with torch.no_grad():
            features = self.features(frames, names).cpu().numpy()
            if self.adapted is None:
                return [Features(each.ravel(), None, len(each)) for each in features]
            with self.adapted.disable_adapter():
                bases = self.features(frames, names).cpu().numpy()
        return [Features(each.ravel(), base.ravel(), len(each)) for each, base in zip(features, bases, strict=True)]

    def features(self, frames: Sequence[np.ndarray], names: Sequence[str]) -> Tensor:
        """(batch, tokens, width) float32, rounded to bfloat16. Gradients pass through the rounding."""
        side, spec = (self.spec.image_size,) * 2, self.spec
        inputs = self._processor(
            text=[self._text(name) for name in names],
            images=[[Image.fromarray(frame).resize(side, Image.Resampling.BICUBIC)] for frame in frames],
            padding=True,
            padding_side="right",  # so that no token's position depends on the rest of its batch
            return_tensors="pt",
        ).to(self.device, self._whole.dtype)
        states = self._model(**inputs, output_hidden_states=True, use_cache=False).hidden_states[self._layer].float()
        present = inputs["attention_mask"].bool()
        if spec.pooling == "last":
            vectors = states[torch.arange(len(states)), present.sum(1) - 1, None]
        elif spec.pooling == "mean":
            vectors = _mean(states, present)
        else:
            of_image = inputs["input_ids"] == self._whole.config.image_token_id
            question = present & (of_image.cumsum(1) == of_image.sum(1, keepdim=True)) & ~of_image
            vectors = torch.cat([states[of_image].view(len(states), -1, states.shape[2]), _mean(states, question)], 1)
        return vectors.bfloat16().float()

    def _text(self, name: str) -> str:
        for special in self._processor.tokenizer.get_added_vocab():  # a name is words, and never a control token
            name = name.replace(special, " ")
        content = [{"type": "image"}, {"type": "text", "text": self.spec.question.replace(NAME_MARK, name)}]
        if self._processor.chat_template is None:
            return f"{self._processor.image_token}{content[1]['text']}"
        return self._processor.apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)

    def _see_one_tile(self) -> None:
        """Models of the Idefics3 family, such as SmolVLM, would enlarge a frame and cut it into 17 tiles."""
        images, config, side = self._processor.image_processor, self._whole.config, self.spec.image_size
        if hasattr(images, "max_image_size") and hasattr(config, "scale_factor"):
            cell = config.vision_config.patch_size * config.scale_factor
            if side % cell:
                raise PolicyUnusable(f"For '{self.spec.vlm}' the image size must be a multiple of {cell}.")
            images.do_image_splitting = False
            images.size = images.max_image_size = {"longest_edge": side}
            self._processor.image_seq_len = (side // cell) ** 2


def _mean(states: Tensor, chosen: Tensor) -> Tensor:
    return (states * chosen[..., None]).sum(1, keepdim=True) / chosen.sum(1)[:, None, None]
