import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor

import kvcluster
from kvcluster.engines.transformers import attach
from tests.builders import BLOCK
from tests.engines.models import EXACT, assert_identical, assert_resumed
from tests.engines.vision_models import record_encoded_pixels

NAME = "HuggingFaceTB/SmolVLM-256M-Instruct"
BEFORE = "You describe pictures for people who cannot see them, briefly and truthfully. " * 3
AFTER = "Which colour fills this picture? Answer with the name of that colour and nothing else."


def ask_about(processor, colour):
    content = [{"type": "text", "text": BEFORE}, {"type": "image"}, {"type": "text", "text": AFTER}]
    prompt = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    image = Image.new("RGB", (64, 64), colour)
    return processor(text=prompt, images=[image], do_image_splitting=False, return_tensors="pt")


@pytest.mark.download
@pytest.mark.slow
def test_another_image_hits_the_text_before_it_and_the_same_image_hits_through_it():
    processor = AutoProcessor.from_pretrained(NAME)
    model = AutoModelForImageTextToText.from_pretrained(NAME, dtype=torch.float32)
    red, blue = ask_about(processor, "red"), ask_about(processor, "blue")
    assert torch.equal(red.input_ids, blue.input_ids)
    image = (red.input_ids[0] == model.config.image_token_id).nonzero().flatten().tolist()
    plain_red, plain_blue = model.generate(**red, **EXACT), model.generate(**blue, **EXACT)
    assert not torch.equal(plain_red.sequences, plain_blue.sequences)
    encoded = record_encoded_pixels(model)

    with (
        kvcluster.local(nodes=2, config={"pool": {"size": "32MiB", "device": "cpu"}}) as cluster,
        attach(cluster, model, name="a", node=0) as a,
        attach(cluster, model, name="b", node=1) as b,
    ):
        assert_identical(a.generate(**red, **EXACT), plain_red)
        assert a.last_reuse.tokens == 0

        ours = b.generate(**red, **EXACT)
        assert_resumed(ours, plain_red, b.last_reuse.tokens)
        assert b.last_reuse.tokens == (red.input_ids.shape[1] - 1) // BLOCK * BLOCK > image[-1]
        assert b.last_reuse.pulled_bytes["tcp"] > 0
        assert len(encoded) == 1

        ours = a.generate(**blue, **EXACT)
        assert_resumed(ours, plain_blue, a.last_reuse.tokens)
        assert a.last_reuse.tokens == image[0] // BLOCK * BLOCK > 0
