"""Finding where values left a format's range, judging the harm, and fixing it."""
