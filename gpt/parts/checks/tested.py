"""Whether a model is made only of code that gptlab's own tests have checked."""

import hashlib

from gpt.config import ModelConfig
from gpt.model.size import has_only_our_parts
from gpt.parts.provenance import PACKAGE

# That of gpt/model/ when its tests last passed. After any edit there, runs check their model.
TESTED_DIGEST = "9532f5cbad632b18"


def model_code_digest() -> str:
    sources = [source for name, source in PACKAGE.items() if name.startswith("gpt/model/")]
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def is_tested(config: ModelConfig) -> bool:
    return has_only_our_parts(config) and model_code_digest() == TESTED_DIGEST
