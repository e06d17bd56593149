from explorer.app.cli import main

raise SystemExit(main())
