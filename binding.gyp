# scripts/addon.js fills vendor/ and runs this.
{
  'targets': [
    {
      'target_name': 'tensorkeep',
      'sources': ['<!@(node scripts/addon.js units build/units)'],
      'include_dirs': ['native', 'vendor/node-addon-api'],
      # Built with hidden symbols, so the zstd that newer versions of Node export cannot replace it.
      'dependencies': ['vendor/zstd-napi/deps/zstd.gyp:libzstd'],
      'defines': [
        'NAPI_VERSION=8',
        'NAPI_CPP_EXCEPTIONS',
        'NODE_ADDON_API_DISABLE_DEPRECATED',
        'NODE_API_SWALLOW_UNTHROWABLE_EXCEPTIONS',
      ],
      'cflags': ['-fvisibility=hidden', '-Wno-missing-field-initializers'],
      'cflags_cc!': ['-fno-exceptions', '-fno-rtti', '-std=gnu++17'],
      'cflags_cc': ['-std=gnu++20'],
      'ldflags': ['-Wl,-z,noexecstack'],
      'conditions': [['OS=="linux"', {'libraries': ['-ldl']}]],
      'xcode_settings': {
        'CLANG_CXX_LANGUAGE_STANDARD': 'gnu++20',
        'GCC_ENABLE_CPP_EXCEPTIONS': 'YES',
        'GCC_ENABLE_CPP_RTTI': 'YES',
        'GCC_SYMBOLS_PRIVATE_EXTERN': 'YES',
        'MACOSX_DEPLOYMENT_TARGET': '13.3',
      },
    },
  ],
}
