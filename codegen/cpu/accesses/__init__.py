"""How a CPU's vectors reach memory: in a row, through shuffles, or one lane at a time."""
