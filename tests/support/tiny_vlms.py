"""Image-text models of two real architectures, with a few thousand random weights. Nothing is downloaded."""

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

WORDS = "<unk> <pad> <image> Is there a ? red ball blue box green barrel yellow egg purple pill"
TEMPLATE = "{% for part in messages[0].content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}"
LAYERS = {"num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
VISION = {"hidden_size": 16, "image_size": 32, "patch_size": 8, **LAYERS}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: place for place, word in enumerate(WORDS.split())}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=words, unk_token="<unk>", pad_token="<pad>", extra_special_tokens={"image_token": "<image>"}
    )


def text(width):
    return hf.LlamaConfig(vocab_size=80, hidden_size=width, pad_token_id=1, initializer_range=0.2, **LAYERS)


def idefics(folder):
    """SmolVLM's architecture, 24 wide. A 32-pixel frame is 4 tokens."""
    torch.manual_seed(0)
    config = hf.Idefics3Config(
        vision_config=VISION, text_config=text(24), scale_factor=2, image_token_id=2, pad_token_id=1
    )
    hf.Idefics3ForConditionalGeneration(config).save_pretrained(folder)
    hf.Idefics3Processor(hf.Idefics3ImageProcessorPil(), tokenizer(), chat_template=TEMPLATE).save_pretrained(folder)
    return str(folder)


def llava(folder):
    """40 wide. A frame is 16 tokens."""
    torch.manual_seed(0)
    config = hf.LlavaConfig(vision_config=hf.CLIPVisionConfig(**VISION), text_config=text(40), image_token_index=2)
    hf.LlavaForConditionalGeneration(config).save_pretrained(folder)
    images = hf.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    hf.LlavaProcessor(
        images, tokenizer(), 8, "default", chat_template=TEMPLATE, num_additional_image_tokens=1
    ).save_pretrained(folder)
    return str(folder)
