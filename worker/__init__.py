"""What prefill and decode workers share: everything in a worker process except its role.

Start at server.py, which builds a worker and serves it. A job comes in through the gRPC service
(service.py), crosses to the loop's thread (core.py, loop.py) and is handed to the role (role.py).
ranks/ has what the processes of one worker share under pipeline or tensor parallelism.
"""
