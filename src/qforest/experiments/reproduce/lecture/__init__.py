"""The experiments of the model-free control lecture, one module per example, numbered as in Sutton and Barto."""
