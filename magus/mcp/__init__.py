"""A Model Context Protocol server: magus as an assistant's eyes and ears on some folders."""
