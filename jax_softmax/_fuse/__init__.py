"""`fuse`: finds the softmaxes in a traced function, and gives to the kernels those that gain.

Each line imports only from those below it.

    api          the decorator and `explain`; `nnx_state` and `trees` get the call traced
    interpreter  runs a plan in place of its jaxpr, through loops, calls and custom rules
    plan         decides about each softmax of one jaxpr; `report` holds what it says
    weights      a softmax whose result is stored; `rows`, a loss, entropy or divergence, run by
                 `passes`; `sums`, any other sum over a row; `schedule` puts them in order
    readers      the sums and gathers after a softmax; `logits`, the steps before it
    cost         the bytes that each form moves, at the speeds in `figures`
    meshes       whether a kernel would gather
    storage      which arrays XLA keeps in memory
    normalisers  softmax, log_softmax and logsumexp themselves; `indices`, labels and bands
    terms        expressions with their broadcasts undone; `views`, the reshapes in them
    graph        a jaxpr as values and their readers, with its calls and our `own_calls` opened
"""
