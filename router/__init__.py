"""The OpenAI API in front of the workers. It imports no engine and loads no weights.

`router.py` builds a router from the folders below. Each imports only from folders after it.

    api/            HTTP routes, keys, and the formats of replies
    dispatch/       runs a request's jobs on workers, with failover
    request/        from a request's body to its jobs
    teams/          the keys of --api-keys-file, and the limits on what enters the router
    output/         from tokens to text, logprobs and tool calls
    observability/  metrics, traces and reports on workers
    workers/        the `Worker` protocol, and which workers exist and are healthy
    routing/        the policies, and the load and KV index that they read

A *choice* is one of a request's outputs (`n` for each prompt), and a *job* is a choice as the
router sends it to a worker.

To follow one request, start at `CompletionHandler.handle` in api/completions.py.
"""
