"""Graph operations for layers, costs and optimizers. They use only PyTensor, so they run on every back end."""
