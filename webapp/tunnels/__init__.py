"""The web process's end of the tunnels, on the same port as the pages. docs/protocols.md describes them."""
