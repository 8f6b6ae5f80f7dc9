"""How a model is called: the nesting of its inputs and outputs, and the sizes that it accepts."""
