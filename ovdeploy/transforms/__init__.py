"""The techniques that make a model faster, each as a transform: a model goes in, and a model comes out."""
