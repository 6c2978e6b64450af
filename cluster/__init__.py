"""Runs a whole cluster on Ray, for `kvrelay serve`. No other package imports Ray.

Start at `serve.py`. `controller.py` keeps the wanted number of workers, with a `WorkerSupervisor`
for each, which restarts the worker's actors when they die. `placement.py` chooses their nodes, and
`ray_setup/` starts or joins Ray itself. Ray only starts and stops processes: no token or KV passes
through it.
"""
