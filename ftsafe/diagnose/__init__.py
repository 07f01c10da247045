"""Finding out what is wrong: doctor, audit and out-of-memory notes."""
