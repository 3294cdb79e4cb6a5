"""Questions and pairs: reading them, prompting with them, and parsing the answers."""
