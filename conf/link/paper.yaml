# The MOAA paper's link, which is also the default in Python: 10 mW, 50 dB, 14 symbols a millisecond.
name: paper
