"""Makes a compiled graph into the function that Dynamo calls."""
