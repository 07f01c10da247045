from ftsafe.cli import main

raise SystemExit(main())
