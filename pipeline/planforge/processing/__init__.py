"""From raw items to tensors, and from tensors to answers: for samples and for `predict` alike."""
