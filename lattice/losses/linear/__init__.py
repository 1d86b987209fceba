"""CTC behind a linear layer, whose logits never exist whole."""
