__attribute__((used)) static const char digest[] = "sources af490536";
