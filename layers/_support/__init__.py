"""These checks and helpers import nothing else of ropewalk."""
