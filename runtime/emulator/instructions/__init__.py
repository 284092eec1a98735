"""What each PTX instruction computes."""
