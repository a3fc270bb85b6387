"""How the processes of a job find each other and their GPUs, under any launcher."""
