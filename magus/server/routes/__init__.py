"""The HTTP routes. `server/app.py` lists their routers."""
