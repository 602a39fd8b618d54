"""What the head reads: one vector a row from a frozen model, and where those vectors lie."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fedpriv.data.rows import Rows
from fedpriv.data.tokenising import load_tokenizer, tokenise
from fedpriv.experiment.settings import Runtime
from fedpriv.training.features import Encoder

Features = NDArray[np.float32]

# These normalise after every block, so their layers are alike in scale and can be averaged.
LAYERS_ALIKE = ("albert", "bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")

REMEMBERED_BYTES = 256 << 20
PROBE_TOKENS = 64

# Made-up text of many kinds. Its mean is a first centre that costs no budget.
ORDINARY_TEXTS = (
    "The council will vote next week on a plan to rebuild the old bridge, which has been closed "
    "to traffic since the spring floods.",
    "I ordered this for my mother and it arrived two days late, but she loves it and uses it "
    "every morning.",
    "Patient reports a dry cough and mild fever for three days. No chest pain. Advised rest and "
    "fluids.",
    "can't log in again... tried resetting my password twice, please help!",
    "Sales rose 4% in the third quarter, although higher wages and fuel prices cut into the "
    "company's profit.",
    "We walked along the river until it got dark, and neither of us said a word about what had "
    "happened.",
    "The tenant shall give thirty days' written notice before the end of the term, failing which "
    "this agreement is renewed.",
    "What is the best way to cook rice without it sticking to the pan?",
    "Researchers measured how quickly the cells divided at five temperatures and found no clear "
    "difference between the groups.",
    "Thanks for your message. I am out of the office until Monday and will reply when I get back.",
    "Honestly the worst hotel I have stayed in. The room was cold, the staff were rude, and "
    "nobody cared.",
    "She scored twice in the second half, and the home side held on for their first win of the "
    "season.",
    "After the update the program crashes whenever a large file is opened. The log shows a "
    "memory error.",
    "Born in 1902 in a small fishing village, he studied music in the capital and later wrote "
    "three operas.",
    "What a great night, can't wait to see you all again soon",
    "Some people think that children learn best through play, while others would rather see more "
    "homework and stricter rules.",
)


class FrozenModel:
    """Mean-pooled features, worked out once for each text and kept in memory only."""

    # Of the model used last, by tokens. They outlive a run, for the next one of a sweep.
    _remembered: ClassVar[dict[tuple[object, ...], dict[bytes, Features]]] = {}

    def __init__(self, name: str, runtime: Runtime) -> None:
        self.name, self.encoder = name, Encoder(name, runtime)
        self.tokenizer = load_tokenizer(name)
        self.layer_weights = layer_weights(self.encoder.model.config.model_type, self.encoder.depth)
        # A folder may have been given other weights since the last run.
        sums = (float(weights.sum()) for weights in self.encoder.model.parameters())
        identity = (name, runtime.precision, *sums)
        if identity not in self._remembered:
            self._remembered.clear()
        self.known = self._remembered.setdefault(identity, {})

    def features(self, tables: Sequence[Rows]) -> list[Features]:
        """For each table. A row that is blank, or that the model cannot read, gives zeros."""
        keys = [
            tokens.tobytes()
            for rows in tables
            for tokens in np.split(rows.tokens.astype(np.int32, copy=False), rows.offsets[1:])[:-1]
        ]
        missing = [key for key in dict.fromkeys(keys) if key not in self.known]
        rows = Rows.of([np.frombuffer(key, np.int32).tolist() for key in missing])
        new = dict(zip(missing, self._computed(rows), strict=True)) if missing else {}
        features = np.empty((len(keys), self.encoder.width), np.float32)
        for row, key in enumerate(keys):
            features[row] = new[key] if key in new else self.known[key]
        row_bytes = 4 * self.encoder.width + 1024
        if (len(self.known) + len(new)) * row_bytes > REMEMBERED_BYTES:
            self.known.clear()
        if len(new) * row_bytes <= REMEMBERED_BYTES:
            self.known.update(new)
        return np.split(features, np.cumsum([len(rows) for rows in tables]))[:-1]

    def of_texts(self, texts: Sequence[str]) -> Features:
        longest = min(PROBE_TOKENS, self.tokenizer.model_max_length)
        return self.features([tokenise(self.tokenizer, texts, longest)[0]])[0]

    def _computed(self, rows: Rows) -> Features:
        features = self.encoder.pooled_features(rows, self.layer_weights)
        features[~np.isfinite(features).all(axis=1)] = 0
        return features


def layer_weights(model_type: str, depth: int) -> list[float] | None:
    """The upper half of the layers, with the last counting as much as the others together.

    The last layer alone has lost what its pretraining did not need, such as a review's tone.
    """
    others = depth - depth // 2
    if model_type not in LAYERS_ALIKE:
        return None
    return [0.5 / others] * others + [0.5]


def unit_length(vectors: NDArray[np.floating]) -> Features:
    norms = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return np.asarray(vectors / np.maximum(norms, 1e-12), np.float32)
