"""A jaxpr in a form that is easy to match."""
