"""The viewer: a local web page, its server, and its export as a single HTML file. The front end is in `static`."""
