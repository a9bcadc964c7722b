"""The public verbs, which chain the stages below."""
