"""Makes a compiled graph into the function that Dynamo calls.

`traced` fits its launch plans to AOTAutograd's lists of arguments. Then either `direct` or
`wrapped` calls them. `eager` runs the graph uncompiled, for a fallback or for a `replay`.
"""
