from layers.backends.calls import Operators

OPERATORS: Operators = {}
