/* BCC's prelude includes this, having already included its own copy. */
