"""`python -m bittrue`, which is what `torchrun -m bittrue` starts."""

from bittrue.cli.main import main

raise SystemExit(main())
