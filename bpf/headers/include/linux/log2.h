/* BCC's prelude includes this, and needs nothing from it. */
