"""The cross-entropy of `x @ w`, and its gradients, without the logits."""
