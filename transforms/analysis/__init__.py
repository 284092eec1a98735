"""What passes ask about a graph, with one module for each question. Nothing here changes one.

    aliases           Which values share memory?
    liveness          When is that memory needed?
    peak              How much of it does a whole step need at once?
    effects           What must keep its order, though no operand says so?
    ordering          What depends on what, and which orders respect that?
    costs             What does work cost on the target?
    layout            Where do the elements of a view lie?
    iteration_space   Which results can share a nest of loops?

A *step* of a function is the position of a node in it. A *training step* is a forward and its
backward.
"""
