"""How work is cut up to bound its memory. The code that does the work and the estimates both read it here."""

MODES = ("keep", "recompute", "offload")  # for the activations; see `adapt.activations`
MLP_TOKENS = 1024  # in a piece of an MLP that is recomputed
ROWS_AT_ONCE = 256  # of logits in float32
STEP = 4096  # a stock model builds a mask of this many rows to continue from its cache
RECITALS = 6  # passages that the model repeats, for calibration's first ranking
