"""Parts that name `context` get the token ids, in training, in sampling and in an export."""

from pathlib import Path

import torch
from support.processes import gptlab
from support.reference import assert_exports_exactly, random_ids, random_model
from support.runs import train
from torch import nn

import gpt
from gpt.parts.checks.traits import is_incremental

BIGRAM = """
import gpt
from torch import nn
from torch.nn import functional as F

@gpt.register("feed_forward", "bigram")
class Bigram(gpt.FeedForward):
    def __init__(self, config):
        super().__init__(config)
        self.table = nn.Embedding(config.vocab_size, config.emb_dim)

    def forward(self, x, context):
        previous = F.pad(context.ids, (1, 0))[:, :-1]
        return super().forward(x) + self.table((context.ids + 3 * previous) % 257)
"""


class Recorder(nn.Module):
    def __init__(self, config):
        super().__init__()

    def forward(self, x, scale=1, *, context):
        self.context = context
        return x * scale


class AfterEndOfText(gpt.FeedForward):
    """It looks back for one token, which a test on random ids may never contain."""

    def forward(self, x, context):
        return super().forward(x) + (context.ids == 999).cumsum(1)[..., None]


def test_a_feed_forward_part_gets_the_ids_and_the_document_ids():
    gpt.register("feed_forward", "recorder")(Recorder)
    model = random_model(feed_forward="recorder")
    part = model.blocks[1].feed_forward
    ids = random_ids(2, 16)
    documents = (ids < 50).cumsum(1)

    model.features(ids, document_ids=documents)
    assert torch.equal(part.context.ids, ids)
    assert torch.equal(part.context.document_ids, documents)
    model(ids)
    assert part.context.document_ids is None
    model.features_of(model.token_embedding(ids))
    assert part.context.ids is None


def test_a_part_that_reads_ids_compiles_as_one_graph_and_gets_no_kv_cache():
    gpt.register("feed_forward", "after_end")(AfterEndOfText)
    model = random_model(feed_forward="after_end", n_layers=1)
    assert not is_incremental(model.config)
    torch._dynamo.reset()
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(random_ids(2, 16)), model(random_ids(2, 16)))


def test_a_part_that_reads_ids_trains_samples_and_exports():
    Path("bigram.py").write_text(BIGRAM)
    train("run", "--set", "imports=[bigram.py]", model__feed_forward="bigram").ok()
    loaded = gpt.load("run")

    ids = list(b"def ")
    for _ in range(8):
        ids.append(loaded.model(torch.tensor([ids]))[0, -1, :128].argmax().item())
    sampled = gptlab("sample", "run", "--prompt", "def ", "--temperature", 0, "--max-tokens", 8)
    assert bytes(ids).decode() in sampled.ok().out
    assert assert_exports_exactly(loaded.model, loaded.code) == "gptlab"
