"""Sentences that explain one form of a fault. The usual form's is its rule's `explanation`."""

CARRIES = "A move carries only parameters, buffers and child modules."
CONSTANT = "This tensor needs no gradient, so it is a constant and has no effect on the autograd graph."
DERIVED = "It was computed once from {source}, so it follows neither a move nor training of that parameter."
MEMOISED = "Its cache does not know of devices, and no move reaches it."
TRAINABLE_BUFFER = "It needs gradients, but is a buffer: it is saved and moved, and no optimizer is given it."
SKIPS_SUPER = "This override never calls `super().{method}()`, so it moves only what it names."
SPLIT_BUFFERS = (
    "A move copies each registered buffer by itself, so a write to one no longer shows in the other."
)
MOVE_REPLACES_PARAMETERS = "On XLA, and to or from meta, a move puts new Parameter objects into the model."
OPTIMIZER_STATE = "Moving a model does not move the running averages that an optimizer keeps for it."
