"""One head's attention pattern in one game. It is looked at, and neither tested nor saved."""
