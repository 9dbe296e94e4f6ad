from drrsim.cli import run_program

run_program()
